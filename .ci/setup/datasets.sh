apt_install dataset-fashion-mnist
