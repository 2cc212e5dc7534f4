from basicts_ext import Config

CFG = Config("MSSTDT", "PEMS07", horizon=24)
