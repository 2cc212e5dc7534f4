from basicts_ext import Config

CFG = Config("AnalogNet", "PEMS04", num_steps=1500)
