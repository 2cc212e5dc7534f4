from basicts_ext import Config

CFG = Config("DiffSTG", "PEMS04", horizon=24)
