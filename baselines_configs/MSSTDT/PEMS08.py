from basicts_ext import Config

CFG = Config("MSSTDT", "PEMS08", horizon=24)
