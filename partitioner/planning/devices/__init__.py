"""What devices can run: profiles, the files that hold them, and the rules that apply them."""
