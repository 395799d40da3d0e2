"""Compare what two models compute: their outputs, their declared dims and their inner tensors."""
