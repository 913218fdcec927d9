"""What the Python tests share. None of it uses the code under test to read or write."""
