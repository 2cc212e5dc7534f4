from basicts_ext import Config

CFG = Config("STGCN", "PEMS03")
