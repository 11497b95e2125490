"""What users call: verify, assert_equivalent and Chain."""
