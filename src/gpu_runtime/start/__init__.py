"""A container's start. Read `request` and `pipeline` first: every way in goes through those two.

Each way in is then one file: `wrapper`, `prestart_hook`, `cdi_hook` and `process`. The wrapper applies its
Plan through `bundle_edit`, and the other three through `live`.
"""
