apiVersion: 1
providers:
  - name: fullsend
    type: file
    options: {path: /etc/fullsend/dashboards}
