"""The templates for dense layers. `layer.py` has what they share."""
