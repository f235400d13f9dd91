"""The 2020 kit and Ray 0.8: old keys, env ids, base classes and flags are translated here."""
