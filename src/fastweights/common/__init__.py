"""What every package may use: argument checks, errors, files, devices and the terminal."""
