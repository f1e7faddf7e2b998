apiVersion: 1
providers:
  - name: bidloop
    type: file
    options:
      path: /etc/bidloop
