"""What differs between makers of GPUs, in a file each. `devices.py` is their only user."""
