from basicts_ext import Config

CFG = Config("VAR", "METR-LA")
