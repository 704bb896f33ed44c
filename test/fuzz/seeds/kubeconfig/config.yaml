apiVersion: v1
kind: Config
current-context: lab
contexts:
  - name: lab
    context: {cluster: lab, user: admin, namespace: shop}
clusters:
  - name: lab
    cluster:
      server: https://api.lab.test:6443
      certificate-authority-data: LS0tLS1CRUdJTiBY
users:
  - name: admin
    user:
      token: example
      client-key: keys/admin.key
      exec: {command: ./login, args: [get-token]}
