# Goes with either shape. It stands apart because a pod then needs a database.
store:
  existingSecret: database
  key: uri
