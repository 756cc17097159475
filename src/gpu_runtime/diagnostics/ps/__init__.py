"""Finds which container holds which GPU. Nothing is recorded at a start: all is read from the running system.

`holders` puts the `report` together. `containers` finds the containers among the processes, `engine_state`
names them, and `access` tells which devices each can open.

The node service adds the devices' states and usage, in `survey`. It `answers` each user who should `ask`, with the
`document` that this user may see.
"""
