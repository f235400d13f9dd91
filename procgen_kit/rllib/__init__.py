"""The one layer that knows RLlib's classes. tests/test_rllib_contract.py pins what it assumes."""
