from basicts_ext import Config

CFG = Config("MSSTDT", "PEMS04", horizon=24)
