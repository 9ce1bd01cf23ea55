"""What every other package needs: errors, text, signals, process groups, files and staged output."""
