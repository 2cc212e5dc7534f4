from basicts_ext import Config

CFG = Config("STID", "PEMS03")
