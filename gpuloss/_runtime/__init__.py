"""What every loss goes through, from its arguments to the C core or to torch ops."""
