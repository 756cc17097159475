"""Puts the driver into an image's /etc/ld.so.cache, so that the loader finds it first.

`plan.loader` has chosen the directories. Start at `cache`, which makes the file in one of two ways:

- It merges the driver's entries into the image's own cache, with `linux.ldcache`.
- It has the host's ldconfig read the image. `ldconfig` finds that program and talks to the child that runs it,
  and `sandbox` is that child. There ldconfig sees no volume and can make no link, so `library_dirs` shows it the
  volumes beforehand, and makes the links afterwards.

`linker-cache: auto` merges if `freshness` finds the image's cache up to date with the directories that `conf` reads.
"""
