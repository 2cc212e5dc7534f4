from basicts_ext import Config

CFG = Config("STDMAE", "PEMS-BAY", adjacency="self_loops")
