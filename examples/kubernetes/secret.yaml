# The password that etcd requires and the launchers log in with.
# Put in one of your own before you apply this, such as the output of `openssl rand -hex 16`.
apiVersion: v1
kind: Secret
metadata:
  name: training-etcd
stringData:
  password: replace-me
