"""Reading and writing the pickles inside torch's and Paddle's files, without running any code of theirs."""
