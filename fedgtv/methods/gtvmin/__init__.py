"""GTVMin as a method, with the learning of its graph."""
