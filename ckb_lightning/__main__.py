from ckb_lightning.cli import program

if __name__ == "__main__":
    program()
