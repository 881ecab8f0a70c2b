add_unit_tests(plugin plugin_objects)
