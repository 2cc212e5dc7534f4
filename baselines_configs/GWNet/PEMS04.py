from basicts_ext import Config

CFG = Config("GWNet", "PEMS04")
