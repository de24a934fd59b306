"""What every part shares: specs, signatures, targets and errors. Private; it needs no TVM."""
