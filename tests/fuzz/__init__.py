"""Fuzzers: random valid programs compared across back ends, and invalid ones that must be refused well."""
