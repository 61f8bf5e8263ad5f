"""On a script's PYTHONPATH, this makes the hub libraries retry without waiting."""

import time

time.sleep = lambda seconds: None
