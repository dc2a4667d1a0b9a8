from fairprune_hub import launch_space

if __name__ == "__main__":
    launch_space()
