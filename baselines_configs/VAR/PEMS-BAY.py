from basicts_ext import Config

CFG = Config("VAR", "PEMS-BAY")
