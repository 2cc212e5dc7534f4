from basicts_ext import Config

# Download the LibCity files by hand, from the links in the README of github.com/BUAABIGSCity/PDFormer. Then:
#   basicts data import T-Drive.grid --name T-Drive
CFG = Config("AnalogNet", "T-Drive")
