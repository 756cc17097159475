# TRANSITIONAL: this file. Import from the modules below.
from gpu_runtime.node.driver.contents import *  # noqa: F403
from gpu_runtime.node.model import CONSUMER_BRANDS as CONSUMER_BRANDS
