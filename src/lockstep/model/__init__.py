"""The encoder, packing, dropout and the heads. Nothing here knows Lightning."""
