"""The means to write a loop nest as TensorIR, and to read a definition into one. Private."""
