from basicts_ext import Config

CFG = Config("STGCN", "PEMS-BAY", adjacency="self_loops")
