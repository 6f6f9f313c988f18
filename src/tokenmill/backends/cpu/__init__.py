"""The native CPU back end. Python lays out memory and programs; `_native` computes."""
