from stand_in_server import VllmHandler, serve

serve(VllmHandler)
