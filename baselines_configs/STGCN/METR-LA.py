from basicts_ext import Config

CFG = Config("STGCN", "METR-LA", adjacency="self_loops")
