from stand_in_server import SglangHandler, serve

serve(SglangHandler)
