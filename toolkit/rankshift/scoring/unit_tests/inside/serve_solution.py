"""Imports the model's code, and does with it what the tests ask from their own sandbox."""

import builtins
import importlib
import operator
import random

from remote import FORWARDED, Peer, call

operations = {name: getattr(builtins, name, None) or getattr(operator, name) for name in FORWARDED}
operations.update(call=call, getattr=getattr, load=lambda: importlib.import_module("solution"))
peer = Peer(operations)
random.seed(0)
peer.serve()
