from basicts_ext import Config

CFG = Config("LastValue", "PEMS07")
