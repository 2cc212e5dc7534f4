from basicts_ext import Config

CFG = Config("VAR", "PEMS07")
