"""The one layer that knows RLlib's classes. tests/rllib/test_rllib_contract.py pins what it assumes."""
