"""The fast paths of training. --plain runs none of them.

They wrap the model's own `forward`, and restore every attribute that they override before the
step ends. The model that trains is thus the one that is validated and saved.
"""
