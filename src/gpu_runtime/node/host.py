# TRANSITIONAL: this file. Import from the modules below.
from gpu_runtime.node.devices import create_nodes, make_char_link, make_node, may_create_nodes
from gpu_runtime.node.modules import load_module

__all__ = ["create_nodes", "load_module", "make_char_link", "make_node", "may_create_nodes"]
