from basicts_ext import Config

CFG = Config("HistoricalAverage", "PEMS08")
