from basicts_ext import Config

CFG = Config("STNorm", "PEMS07")
