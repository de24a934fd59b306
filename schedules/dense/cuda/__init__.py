"""Dense layers on a GPU. A *packet* is the 16 bytes of eight adjacent channels."""
